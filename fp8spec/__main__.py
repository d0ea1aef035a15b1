from fp8spec.cli.main import main

main()
