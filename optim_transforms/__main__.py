"""`python -m optim_transforms`: trains a small transformer with several optimizers."""

from optim_transforms.demo.cli import main

if __name__ == "__main__":
    main()
