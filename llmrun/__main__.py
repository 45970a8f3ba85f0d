from llmrun.cli.main import main

main()
