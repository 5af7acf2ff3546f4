"""What `implicit` and the ready-made solvers share: one rule, one linear solver, one test of a solution."""
