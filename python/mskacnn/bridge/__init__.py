"""Scoring over a socket: the protocol, the server, the Python client, replay, and the LabVIEW Python Node.

Client -> listener -> Handler -> part or monitor session -> scorer and journal
"""
