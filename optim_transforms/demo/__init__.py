"""The program behind `python -m optim_transforms`. Its interface is the command line."""
