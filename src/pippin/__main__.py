from pippin.cli import start

start()
