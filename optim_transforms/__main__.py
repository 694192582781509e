"""`python -m optim_transforms`: trains a small transformer with several optimizers."""

from optim_transforms.demo import interrupts

if __name__ == "__main__":
    interrupts.exit_on_interrupt()

    from optim_transforms.demo.cli import main

    main()
