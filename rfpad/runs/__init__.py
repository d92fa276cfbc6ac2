"""Running a user's program and watching it, in all of its Python processes.

A *probe* is a function `install(process, settings)`, named as `"module:install"`. It is called as
each Python process of the run starts, hooks what it wants to see, and sends its findings back with
`process.send`. `run_script` runs a script with probes, and `watching_here` watches a block of the
current process.
"""

from rfpad.runs.process import Process
from rfpad.runs.script import ScriptRun, check_script, run_script
from rfpad.runs.watch import Watch, watching_here

__all__ = ["Process", "ScriptRun", "Watch", "check_script", "run_script", "watching_here"]
