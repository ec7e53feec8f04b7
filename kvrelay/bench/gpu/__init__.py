"""`python -m kvrelay.bench.gpu`: checks and times kvrelay on one GPU, with no Ray, UCX, network or installation."""
