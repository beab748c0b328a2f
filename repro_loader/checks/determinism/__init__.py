"""One seed must give one output."""
