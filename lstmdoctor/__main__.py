from lstmdoctor.cli.app import main

main()
