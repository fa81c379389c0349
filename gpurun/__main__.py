from gpurun.cli.main import main

main()
