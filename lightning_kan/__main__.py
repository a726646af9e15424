from lightning_kan.cli import main

if __name__ == "__main__":
    main()
