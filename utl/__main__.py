from utl.cli.main import main

main(prog_name="utl")
