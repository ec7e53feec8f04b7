from kvrelay.cli.app import main

main()
