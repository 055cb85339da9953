"""The lossd server. Imports point one way: server → api → engine → losses."""
