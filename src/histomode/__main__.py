from histomode._cli.main import run_program

run_program()
