"""The general back end, which runs any causal decoder through transformers' own modelling code."""
