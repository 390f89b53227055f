from pippin.cli import main

main()
