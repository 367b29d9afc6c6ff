from ifsgen.cli import report

if __name__ == "__main__":
    report()
