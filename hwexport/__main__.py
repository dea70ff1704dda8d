from hwexport.cli import main

main()
