from ifsgen.cli import construct

if __name__ == "__main__":
    construct()
