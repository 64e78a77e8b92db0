"""The bases that GPL attaches to. This is the only code that accesses the internals of LeRobot's models."""
