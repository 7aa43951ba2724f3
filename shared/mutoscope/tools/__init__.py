"""What is not on the serving path: simulators, load tests, and making and scoring weights."""
