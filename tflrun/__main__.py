from tflrun.cli import main

main()
