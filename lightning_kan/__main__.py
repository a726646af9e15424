import gc

from lightning_kan.cli import main

if __name__ == "__main__":
    gc.freeze()
    main()
