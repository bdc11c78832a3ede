import argparse
import dataclasses
import os

import stand_in_gpu

parser = argparse.ArgumentParser("python -m stand_in_gpu", epilog=stand_in_gpu.Machine.__doc__)
for field in dataclasses.fields(stand_in_gpu.Machine):
    parser.add_argument(f"--{field.name}", type=field.type, default=field.default)
parser.add_argument("command", nargs=argparse.REMAINDER)
flags = vars(parser.parse_args())
command = flags.pop("command") or parser.error("name a command to run")
os.execvpe(command[0], command, stand_in_gpu.Machine(**flags).environment())
