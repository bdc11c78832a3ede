import argparse
import dataclasses
import os

from support import stand_in_driver

parser = argparse.ArgumentParser("python -m support.stand_in_driver", epilog=stand_in_driver.Machine.__doc__)
for field in dataclasses.fields(stand_in_driver.Machine):
    parser.add_argument(f"--{field.name}", type=field.type, default=field.default)
parser.add_argument("command", nargs=argparse.REMAINDER)
flags = vars(parser.parse_args())
command = flags.pop("command") or parser.error("name a command to run")
os.execvpe(command[0], command, stand_in_driver.Machine(**flags).environment())
