"""Load tests of a running fleet, and the traces and charts that they share with the simulator."""
