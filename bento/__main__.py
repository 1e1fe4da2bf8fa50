from bento.cli.main import main

main()
