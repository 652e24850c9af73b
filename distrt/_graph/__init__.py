"""Recording what eager dispatch does, improving it, and replaying it."""
