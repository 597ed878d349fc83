"""`accelerate launch -m hmc_hf.finetune`, which is the same command as `hmc-hf finetune`."""

if __name__ == "__main__":
    import sys

    from hmc_hf._cli import main

    sys.exit(main(["finetune", *sys.argv[1:]]))
