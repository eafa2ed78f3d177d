from busload.cli import main

main()
