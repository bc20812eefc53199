from mtf_lib.cli.main import main

main()
