"""Supervision trees of tasks and processes, in Erlang/OTP's vocabulary."""

from asyncrl.actors.child import Inherited
from asyncrl.actors.processes import ForkServer, Process, ProcessDied, open_fork_server
from asyncrl.actors.specs import Actor, Budget, Child, Exit, Node, Restart
from asyncrl.actors.supervisor import Escalation, Supervisor

__all__ = [
    "Actor",
    "Budget",
    "Child",
    "Escalation",
    "Exit",
    "ForkServer",
    "Inherited",
    "Node",
    "Process",
    "ProcessDied",
    "Restart",
    "Supervisor",
    "open_fork_server",
]
