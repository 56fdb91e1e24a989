from oarlock.transport.single_host import SingleHost

Channel = SingleHost
