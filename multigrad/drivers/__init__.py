"""The drivers run an optimizer to the end: `minimize`, `least_squares` and `fit_full_batch`.

Data flows one way through them, and no part calls back into the one before it:

    function or model  ->  Objective  ->  Solver  ->  Result  ->  the user's callbacks
                           objective.py   solver.py               api.py
"""
