"""Measures diagnosis on synthetic scenes: a simulated week of a queue, written into each system's real schema.

A workload and a fault make a scene, which the simulator plays. `harm` says whether the fault matters yet, `staging` and
`systems` write the rows, `trials` asks for a diagnosis, and `causes` marks it. Only the last two see an answer.
"""
