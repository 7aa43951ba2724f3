"""Load tests of a running fleet, and the files and charts that the operator's tools share."""
