from rffm.cli import main

main()
