# GDPO on the demo's task: accuracy and brevity are each normalised before they are added.
extends: demo.yaml
run:
  steps: 10
algorithm:
  estimator: gdpo
  component_weights: {accuracy: 1.0, brevity: 0.5}
