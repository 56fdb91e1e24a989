from oarlock.transport.process_group import ShmProcessGroup

Group = ShmProcessGroup
