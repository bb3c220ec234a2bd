"""The optimizers: a file for each rule, a base class for all that they share, and the schedules."""
