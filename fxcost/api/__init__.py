"""`analyze` and `plan` as chains of passes, and the results that they return."""
