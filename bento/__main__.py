from bento.surface.cli.main import main

main()
