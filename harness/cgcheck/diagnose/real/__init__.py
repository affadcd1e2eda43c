"""`diagnose --real`: starts the deployment itself, sends it traffic, and checks every step."""
