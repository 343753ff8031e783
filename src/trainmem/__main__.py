from trainmem.cli import app

app(prog_name="trainmem")
