"""The tuned decoder's kernel sets: plain torch, compiled CPU and Triton. interface.py defines what each provides."""
