from mmtool.cli.main import main

main()
