# The recipe of the plugin in toy_plugin.py.
views: 1
executor:
  learning_rate: 3.0e-3
  lora_targets: [expert]
