"""Carries masks through a converted model, so that each sequence gets its result alone.

`hooks` sends each call of a layer or of a `keras.ops` node to `dispatch`, which runs it in one of
three ways:

1. `trusted` lists the layers that are known to respect a mask. They run on the whole batch.
2. `proof` traces any other layer, and checks its TensorFlow ops against `graph_rules`. If no op
   mixes the cells of a padded axis, the layer runs on the whole batch too.
3. What is left runs once per sequence (`one_by_one`), or raises if even that would be wrong.
"""
