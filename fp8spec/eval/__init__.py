"""`fp8spec eval`: a paired comparison of a served model with its baseline, ending in a verdict."""
