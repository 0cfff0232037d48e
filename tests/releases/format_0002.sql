-- The rows of a database in format 0002. Each value is text, which DuckDB casts to its column.
DELETE FROM _graphstore;
INSERT INTO _graphstore (key, value) VALUES
  ('definitions', 'model_summary _known_labels _dtype_spellings _fusion_kinds _fusion_steps _model_id _nodes_of _tensors_of _edges_of _chosen _labels _links_of exact_sum _node node_id_of find_nodes _measure _measured _longest _depths node_depths topological_order _reach ancestors descendants nodes_between shortest_path critical_path dead_nodes level_widths parallelism tensor_lifetimes live_bytes live_at_peak _breakdown cost_by_op cost_by_family cost_by_dtype cost_by_module hotspots arithmetic_intensity unknown_costs bottlenecks unmatched_events profile_totals _leading kernels _device _timed roofline roofline_totals _handovers match_chains fusion_candidates duplicate_computations foldable_nodes _permutation no_op_nodes op_inventory_of op_inventory _support unsupported_ops frequent_patterns conv_shapes_of conv_shapes matmul_shapes_of matmul_shapes same_structure_of same_structure nearest_models _staged islands offload_summary _crossings cut_points pipeline_stages');
INSERT INTO models (model_id, model, format, source, digest, producer, dims, standard_dims, config, metadata, tags, ingested_at, cost_version, input_tensor_ids, output_tensor_ids, base_model, recipe) VALUES
  ('1', 'net', 'onnx', '/models/net.onnx', '6b656285d1f7c047e33fbd693ad4d564', NULL, '{batch=2}', '{batch=2}', NULL, '{"onnx":{"ir_version":10,"opsets":{"":21,"ai.onnx.ml":3,"com.microsoft":1,"custom":1}}}', '[kept]', '2026-12-31 20:25:22.955219', '2', '[0]', '[6]', NULL, NULL),
  ('2', 'net@q', 'onnx', NULL, '2514dcd3110fb5c9c26b3f3dacba5a65', NULL, '{batch=2}', '{batch=2}', NULL, '{"onnx":{"ir_version":10,"opsets":{"":21,"ai.onnx.ml":3,"com.microsoft":1,"custom":1}}}', '[q]', '2026-12-31 20:25:22.955219', '2', '[0]', '[6]', 'net', '--weights int8 --fuse'),
  ('3', 'net@train', 'onnx', NULL, '89d8a63e828ca54c6ac0d934325e999e', NULL, '{batch=2}', '{batch=2}', NULL, '{"onnx":{"ir_version":10,"opsets":{"":21,"ai.onnx.ml":3,"com.microsoft":1,"custom":1}}}', '[train]', '2026-12-31 20:25:22.955219', '2', '[0]', '[6, 12, 10]', 'net', '--train');
INSERT INTO nodes (model_id, model, node_id, name, op_type, domain, opset, op, family, dtype, module, input_shapes, output_shapes, macs, flops, params, bytes_read, bytes_written, memory_bytes, unknown_reason, executions, is_constant, topo_order, depth, exec_order, device, execution_time_us, parent_node_id, branch, bodies, input_tensor_ids, output_tensor_ids, costed_as, attributes, doc_string, metadata, kernel_id, phase, link_bytes, is_folded) VALUES
  ('1', 'net', '0', 'n0', 'MatMul', '', '21', 'MatMul', 'matmul', 'float32', NULL, '[[2, 8], [8, 8]]', '[[2, 8]]', '128', '256', '64', '320', '64', '384', NULL, '1', 'false', '0', '0', '0', 'CPUExecutionProvider', '7.0', NULL, NULL, NULL, '[0, 1]', '[3]', 'MatMul', '{}', NULL, '{}', NULL, 'forward', '0', 'false'),
  ('1', 'net', '1', 'n1', 'Relu', '', '21', 'Relu', 'activation', 'float32', NULL, '[[2, 8]]', '[[2, 8]]', '0', '16', '0', '64', '64', '128', NULL, '1', 'false', '1', '1', NULL, NULL, NULL, NULL, NULL, NULL, '[3]', '[4]', 'Relu', '{}', NULL, '{}', NULL, 'forward', '0', 'false'),
  ('1', 'net', '2', 'n2', 'MatMul', '', '21', 'MatMul', 'matmul', 'float32', NULL, '[[2, 8], [8, 8]]', '[[2, 8]]', '128', '256', '64', '320', '64', '384', NULL, '1', 'false', '2', '2', '1', 'CPUExecutionProvider', '5.0', NULL, NULL, NULL, '[4, 2]', '[5]', 'MatMul', '{}', NULL, '{}', NULL, 'forward', '0', 'false'),
  ('1', 'net', '3', 'n3', 'Relu', '', '21', 'Relu', 'activation', 'float32', NULL, '[[2, 8]]', '[[2, 8]]', '0', '16', '0', '64', '64', '128', NULL, '1', 'false', '3', '3', NULL, NULL, NULL, NULL, NULL, NULL, '[5]', '[6]', 'Relu', '{}', NULL, '{}', NULL, 'forward', '0', 'false'),
  ('2', 'net@q', '0', 'n0', 'MatMul', '', '21', 'MatMul', 'matmul', 'float32', NULL, '[[2, 8], [8, 8]]', '[[2, 8]]', '128', '256', '64', '168', '0', '168', NULL, '1', 'false', '0', '0', NULL, NULL, NULL, NULL, NULL, NULL, '[0, 1]', '[3]', 'MatMul', '{}', NULL, '{}', '0', 'forward', '0', 'false'),
  ('2', 'net@q', '1', 'n1', 'Relu', '', '21', 'Relu', 'activation', 'float32', NULL, '[[2, 8]]', '[[2, 8]]', '0', '16', '0', '0', '64', '64', NULL, '1', 'false', '1', '1', NULL, NULL, NULL, NULL, NULL, NULL, '[3]', '[4]', 'Relu', '{}', NULL, '{}', '0', 'forward', '0', 'false'),
  ('2', 'net@q', '2', 'n2', 'MatMul', '', '21', 'MatMul', 'matmul', 'float32', NULL, '[[2, 8], [8, 8]]', '[[2, 8]]', '128', '256', '64', '168', '0', '168', NULL, '1', 'false', '2', '2', NULL, NULL, NULL, NULL, NULL, NULL, '[4, 2]', '[5]', 'MatMul', '{}', NULL, '{}', '1', 'forward', '0', 'false'),
  ('2', 'net@q', '3', 'n3', 'Relu', '', '21', 'Relu', 'activation', 'float32', NULL, '[[2, 8]]', '[[2, 8]]', '0', '16', '0', '0', '64', '64', NULL, '1', 'false', '3', '3', NULL, NULL, NULL, NULL, NULL, NULL, '[5]', '[6]', 'Relu', '{}', NULL, '{}', '1', 'forward', '0', 'false'),
  ('3', 'net@train', '0', 'n0', 'MatMul', '', '21', 'MatMul', 'matmul', 'float32', NULL, '[[2, 8], [8, 8]]', '[[2, 8]]', '128', '256', '64', '320', '64', '384', NULL, '1', 'false', '0', '0', NULL, NULL, NULL, NULL, NULL, NULL, '[0, 1]', '[3]', 'MatMul', '{}', NULL, '{}', NULL, 'forward', '0', 'false'),
  ('3', 'net@train', '1', 'n1', 'Relu', '', '21', 'Relu', 'activation', 'float32', NULL, '[[2, 8]]', '[[2, 8]]', '0', '16', '0', '64', '64', '128', NULL, '1', 'false', '1', '1', NULL, NULL, NULL, NULL, NULL, NULL, '[3]', '[4]', 'Relu', '{}', NULL, '{}', NULL, 'forward', '0', 'false'),
  ('3', 'net@train', '2', 'n2', 'MatMul', '', '21', 'MatMul', 'matmul', 'float32', NULL, '[[2, 8], [8, 8]]', '[[2, 8]]', '128', '256', '64', '320', '64', '384', NULL, '1', 'false', '2', '2', NULL, NULL, NULL, NULL, NULL, NULL, '[4, 2]', '[5]', 'MatMul', '{}', NULL, '{}', NULL, 'forward', '0', 'false'),
  ('3', 'net@train', '3', 'n3', 'Relu', '', '21', 'Relu', 'activation', 'float32', NULL, '[[2, 8]]', '[[2, 8]]', '0', '16', '0', '64', '64', '128', NULL, '1', 'false', '3', '3', NULL, NULL, NULL, NULL, NULL, NULL, '[5]', '[6]', 'Relu', '{}', NULL, '{}', NULL, 'forward', '0', 'false'),
  ('3', 'net@train', '4', 'n3.LossGrad', 'LossGrad', 'graphstore', NULL, 'Save', 'movement', 'float32', NULL, '[[2, 8]]', '[[2, 8]]', '0', '0', '0', '0', '64', '64', NULL, '1', 'false', '4', '4', NULL, NULL, NULL, NULL, NULL, NULL, '[6]', '[7]', 'graphstore::Save', '{}', NULL, '{}', NULL, 'backward', '0', 'false'),
  ('3', 'net@train', '5', 'n3.ReluGrad', 'ReluGrad', 'graphstore', NULL, 'ReluGrad', 'activation', 'float32', NULL, '[[2, 8], [2, 8]]', '[[2, 8]]', '0', '16', '0', '128', '64', '192', NULL, '1', 'false', '5', '5', NULL, NULL, NULL, NULL, NULL, NULL, '[7, 6]', '[8]', 'graphstore::Gradient', '{"graphstore_forward":6,"slots":[0]}', NULL, '{}', NULL, 'backward', '0', 'false'),
  ('3', 'net@train', '6', 'n2.MatMulGrad', 'MatMulGrad', 'graphstore', NULL, 'MatMulGrad', 'matmul', 'float32', NULL, '[[2, 8], [8, 8]]', '[[2, 8]]', '128', '256', '0', '320', '64', '384', NULL, '1', 'false', '6', '6', NULL, NULL, NULL, NULL, NULL, NULL, '[8, 2]', '[9]', 'graphstore::Gradient', '{"graphstore_forward":5,"slots":[0]}', NULL, '{}', NULL, 'backward', '0', 'false'),
  ('3', 'net@train', '7', 'n2.MatMulGrad', 'MatMulGrad', 'graphstore', NULL, 'MatMulGrad', 'matmul', 'float32', NULL, '[[2, 8], [2, 8]]', '[[8, 8]]', '128', '256', '0', '128', '256', '384', NULL, '1', 'false', '7', '6', NULL, NULL, NULL, NULL, NULL, NULL, '[8, 4]', '[10]', 'graphstore::Gradient', '{"graphstore_forward":5,"slots":[1]}', NULL, '{}', NULL, 'backward', '0', 'false'),
  ('3', 'net@train', '8', 'n1.ReluGrad', 'ReluGrad', 'graphstore', NULL, 'ReluGrad', 'activation', 'float32', NULL, '[[2, 8], [2, 8]]', '[[2, 8]]', '0', '16', '0', '128', '64', '192', NULL, '1', 'false', '8', '7', NULL, NULL, NULL, NULL, NULL, NULL, '[9, 4]', '[11]', 'graphstore::Gradient', '{"graphstore_forward":4,"slots":[0]}', NULL, '{}', NULL, 'backward', '0', 'false'),
  ('3', 'net@train', '9', 'n0.MatMulGrad', 'MatMulGrad', 'graphstore', NULL, 'MatMulGrad', 'matmul', 'float32', NULL, '[[2, 8], [2, 8]]', '[[8, 8]]', '128', '256', '0', '128', '256', '384', NULL, '1', 'false', '9', '8', NULL, NULL, NULL, NULL, NULL, NULL, '[11, 0]', '[12]', 'graphstore::Gradient', '{"graphstore_forward":3,"slots":[1]}', NULL, '{}', NULL, 'backward', '0', 'false');
INSERT INTO tensors (model_id, model, tensor_id, name, role, is_input, is_output, dtype, declared_shape, shape, elements, bytes, params, unknown_reason, producer_node_id, buffer_id, is_stored, declared_role, stored_bytes, value, metadata, deployment) VALUES
  ('1', 'net', '0', 'x0', 'input', 'true', 'false', 'float32', '[batch, 8]', '[2, 8]', '16', '64', '0', NULL, NULL, '0', 'false', NULL, NULL, NULL, '{}', NULL),
  ('1', 'net', '1', 'w0', 'weight', 'false', 'false', 'float32', '[8, 8]', '[8, 8]', '64', '256', '64', NULL, NULL, NULL, 'true', NULL, NULL, NULL, '{}', NULL),
  ('1', 'net', '2', 'w1', 'weight', 'false', 'false', 'float32', '[8, 8]', '[8, 8]', '64', '256', '64', NULL, NULL, NULL, 'true', NULL, NULL, NULL, '{}', NULL),
  ('1', 'net', '3', 'm0', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '0', '3', 'false', NULL, NULL, NULL, '{}', NULL),
  ('1', 'net', '4', 'x1', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '1', '4', 'false', NULL, NULL, NULL, '{}', NULL),
  ('1', 'net', '5', 'm1', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '2', '5', 'false', NULL, NULL, NULL, '{}', NULL),
  ('1', 'net', '6', 'x2', 'activation', 'false', 'true', 'float32', '[batch, 8]', '[2, 8]', '16', '64', '0', NULL, '3', '6', 'false', NULL, NULL, NULL, '{}', NULL),
  ('2', 'net@q', '0', 'x0', 'input', 'true', 'false', 'float32', '[batch, 8]', '[2, 8]', '16', '64', '0', NULL, NULL, '0', 'false', NULL, NULL, NULL, '{}', NULL),
  ('2', 'net@q', '1', 'w0', 'weight', 'false', 'false', 'int8', '[8, 8]', '[8, 8]', '64', '104', '64', NULL, NULL, NULL, 'true', 'weight', NULL, NULL, '{}', '{"bytes":104,"written_dtype":"float32"}'),
  ('2', 'net@q', '2', 'w1', 'weight', 'false', 'false', 'int8', '[8, 8]', '[8, 8]', '64', '104', '64', NULL, NULL, NULL, 'true', 'weight', NULL, NULL, '{}', '{"bytes":104,"written_dtype":"float32"}'),
  ('2', 'net@q', '3', 'm0', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '0', NULL, 'false', NULL, NULL, NULL, '{}', NULL),
  ('2', 'net@q', '4', 'x1', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '1', '4', 'false', NULL, NULL, NULL, '{}', NULL),
  ('2', 'net@q', '5', 'm1', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '2', NULL, 'false', NULL, NULL, NULL, '{}', NULL),
  ('2', 'net@q', '6', 'x2', 'activation', 'false', 'true', 'float32', '[batch, 8]', '[2, 8]', '16', '64', '0', NULL, '3', '6', 'false', NULL, NULL, NULL, '{}', NULL),
  ('3', 'net@train', '0', 'x0', 'input', 'true', 'false', 'float32', '[batch, 8]', '[2, 8]', '16', '64', '0', NULL, NULL, '0', 'false', NULL, NULL, NULL, '{}', NULL),
  ('3', 'net@train', '1', 'w0', 'weight', 'false', 'false', 'float32', '[8, 8]', '[8, 8]', '64', '256', '64', NULL, NULL, NULL, 'true', 'weight', NULL, NULL, '{}', NULL),
  ('3', 'net@train', '2', 'w1', 'weight', 'false', 'false', 'float32', '[8, 8]', '[8, 8]', '64', '256', '64', NULL, NULL, NULL, 'true', 'weight', NULL, NULL, '{}', NULL),
  ('3', 'net@train', '3', 'm0', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '0', '3', 'false', NULL, NULL, NULL, '{}', NULL),
  ('3', 'net@train', '4', 'x1', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '1', '4', 'false', NULL, NULL, NULL, '{}', NULL),
  ('3', 'net@train', '5', 'm1', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '2', '5', 'false', NULL, NULL, NULL, '{}', NULL),
  ('3', 'net@train', '6', 'x2', 'activation', 'false', 'true', 'float32', '[batch, 8]', '[2, 8]', '16', '64', '0', NULL, '3', '6', 'false', NULL, NULL, NULL, '{}', NULL),
  ('3', 'net@train', '7', 'x2.grad', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '4', '7', 'false', NULL, NULL, NULL, '{}', '{"like":6,"written_dtype":"float32"}'),
  ('3', 'net@train', '8', 'm1.grad', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '5', '8', 'false', NULL, NULL, NULL, '{}', '{"like":5,"written_dtype":"float32"}'),
  ('3', 'net@train', '9', 'x1.grad', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '6', '9', 'false', NULL, NULL, NULL, '{}', '{"like":4,"written_dtype":"float32"}'),
  ('3', 'net@train', '10', 'w1.grad', 'activation', 'false', 'true', 'float32', NULL, '[8, 8]', '64', '256', '0', NULL, '7', '10', 'false', NULL, NULL, NULL, '{}', '{"like":2,"written_dtype":"float32"}'),
  ('3', 'net@train', '11', 'm0.grad', 'activation', 'false', 'false', 'float32', NULL, '[2, 8]', '16', '64', '0', NULL, '8', '11', 'false', NULL, NULL, NULL, '{}', '{"like":3,"written_dtype":"float32"}'),
  ('3', 'net@train', '12', 'w0.grad', 'activation', 'false', 'true', 'float32', NULL, '[8, 8]', '64', '256', '0', NULL, '9', '12', 'false', NULL, NULL, NULL, '{}', '{"like":1,"written_dtype":"float32"}');
INSERT INTO edges (model_id, model, tensor_id, src_node_id, src_slot, dst_node_id, dst_slot) VALUES
  ('1', 'net', '0', NULL, NULL, '0', '0'),
  ('1', 'net', '1', NULL, NULL, '0', '1'),
  ('1', 'net', '3', '0', '0', '1', '0'),
  ('1', 'net', '4', '1', '0', '2', '0'),
  ('1', 'net', '2', NULL, NULL, '2', '1'),
  ('1', 'net', '5', '2', '0', '3', '0'),
  ('2', 'net@q', '0', NULL, NULL, '0', '0'),
  ('2', 'net@q', '1', NULL, NULL, '0', '1'),
  ('2', 'net@q', '3', '0', '0', '1', '0'),
  ('2', 'net@q', '4', '1', '0', '2', '0'),
  ('2', 'net@q', '2', NULL, NULL, '2', '1'),
  ('2', 'net@q', '5', '2', '0', '3', '0'),
  ('3', 'net@train', '0', NULL, NULL, '0', '0'),
  ('3', 'net@train', '1', NULL, NULL, '0', '1'),
  ('3', 'net@train', '3', '0', '0', '1', '0'),
  ('3', 'net@train', '4', '1', '0', '2', '0'),
  ('3', 'net@train', '2', NULL, NULL, '2', '1'),
  ('3', 'net@train', '5', '2', '0', '3', '0'),
  ('3', 'net@train', '6', '3', '0', '4', '0'),
  ('3', 'net@train', '7', '4', '0', '5', '0'),
  ('3', 'net@train', '6', '3', '0', '5', '1'),
  ('3', 'net@train', '8', '5', '0', '6', '0'),
  ('3', 'net@train', '2', NULL, NULL, '6', '1'),
  ('3', 'net@train', '8', '5', '0', '7', '0'),
  ('3', 'net@train', '4', '1', '0', '7', '1'),
  ('3', 'net@train', '9', '6', '0', '8', '0'),
  ('3', 'net@train', '4', '1', '0', '8', '1'),
  ('3', 'net@train', '11', '8', '0', '9', '0'),
  ('3', 'net@train', '0', NULL, NULL, '9', '1');
INSERT INTO op_totals (model_id, model, op_type, domain, opset, op, family, dtype, node_count, params, macs, flops, memory_bytes, known_macs, known_flops, unknown_nodes, folded_nodes) VALUES
  ('1', 'net', 'MatMul', '', '21', 'MatMul', 'matmul', 'float32', '2', '128', '256', '512', '768', '256', '512', '0', '0'),
  ('1', 'net', 'Relu', '', '21', 'Relu', 'activation', 'float32', '2', '0', '0', '32', '256', '0', '32', '0', '0'),
  ('2', 'net@q', 'MatMul', '', '21', 'MatMul', 'matmul', 'float32', '2', '128', '256', '512', '336', '256', '512', '0', '0'),
  ('2', 'net@q', 'Relu', '', '21', 'Relu', 'activation', 'float32', '2', '0', '0', '32', '128', '0', '32', '0', '0'),
  ('3', 'net@train', 'LossGrad', 'graphstore', NULL, 'Save', 'movement', 'float32', '1', '0', '0', '0', '64', '0', '0', '0', '0'),
  ('3', 'net@train', 'MatMul', '', '21', 'MatMul', 'matmul', 'float32', '2', '128', '256', '512', '768', '256', '512', '0', '0'),
  ('3', 'net@train', 'MatMulGrad', 'graphstore', NULL, 'MatMulGrad', 'matmul', 'float32', '3', '0', '384', '768', '1152', '384', '768', '0', '0'),
  ('3', 'net@train', 'Relu', '', '21', 'Relu', 'activation', 'float32', '2', '0', '0', '32', '256', '0', '32', '0', '0'),
  ('3', 'net@train', 'ReluGrad', 'graphstore', NULL, 'ReluGrad', 'activation', 'float32', '2', '0', '0', '32', '384', '0', '32', '0', '0');
INSERT INTO sweeps (model_id, model, dims, standard_dims, params, active_params, weight_bytes, macs, flops, memory_bytes, peak_activation_bytes, kv_cache_bytes, footprint_bytes, known_macs, known_flops, unknown_nodes, cost_version, assumptions, link_bytes) VALUES
  ('1', 'net', '{batch=4}', '{batch=4}', '128', '128', '512', '512', '1088', '1536', '256', '0', '768', '512', '1088', '0', '2', '[]', '0');
INSERT INTO _totals (model_id, model, node_count, tensor_count, input_count, output_count, op_counts, max_fan_in, max_fan_out, max_consumers, depth, layer_depth, params, active_params, weight_bytes, macs, flops, memory_bytes, peak_activation_bytes, kv_cache_bytes, footprint_bytes, known_macs, known_flops, unknown_nodes, assumptions, kernel_count, link_bytes) VALUES
  ('1', 'net', '4', '7', '1', '1', '{MatMul=2, Relu=2}', '2', '1', '1', '4', '2', '128', '128', '512', '256', '544', '1024', '128', '0', '640', '256', '544', '0', '[]', NULL, '0'),
  ('2', 'net@q', '4', '7', '1', '1', '{MatMul=2, Relu=2}', '2', '1', '1', '4', '2', '128', '128', '208', '256', '544', '464', '128', '0', '336', '256', '544', '0', '[]', '2', '0'),
  ('3', 'net@train', '10', '13', '1', '3', '{LossGrad=1, MatMul=2, MatMulGrad=3, Relu=2, ReluGrad=2}', '2', '1', '3', '9', '4', '128', '128', '512', '640', '1344', '2624', '704', '0', '1216', '640', '1344', '0', '[]', NULL, '0');
INSERT INTO _sources (model_id, model, details, checksum, fingerprint, is_named_by_user) VALUES
  ('1', 'net', '{"assumptions":[],"conditions":[],"derived_dims":{},"dim_aliases":{},"example_dims":{},"guessed_dims":[],"name":"dense"}', 'a09d4bc4bfa2061e290cc40b9fceb2c1d4192ee87c97a065b416fd3cf2d7d172', NULL, 'false'),
  ('2', 'net@q', '{"assumptions":[],"conditions":[],"derived_dims":{},"dim_aliases":{},"example_dims":{},"guessed_dims":[],"name":"dense"}', '0e4af49b710b6b9ca41798180794244c65f917a74213511f0ceea8d80600da9f', NULL, 'true'),
  ('3', 'net@train', '{"assumptions":[],"conditions":[],"derived_dims":{},"dim_aliases":{},"example_dims":{},"guessed_dims":[],"name":"dense"}', 'edccc4d5a31097d00facffefa3d447833a0d55dd366af618b28712fdb58a3706', NULL, 'true');
INSERT INTO _lifetimes (model_id, model, tensor_id, first_step, last_step) VALUES
  ('1', 'net', '0', '0', '0'),
  ('1', 'net', '3', '0', '1'),
  ('1', 'net', '4', '1', '2'),
  ('1', 'net', '5', '2', '3'),
  ('1', 'net', '6', '3', '3'),
  ('2', 'net@q', '0', '0', '1'),
  ('2', 'net@q', '4', '0', '3'),
  ('2', 'net@q', '6', '2', '3'),
  ('3', 'net@train', '0', '0', '9'),
  ('3', 'net@train', '3', '0', '1'),
  ('3', 'net@train', '4', '1', '8'),
  ('3', 'net@train', '5', '2', '3'),
  ('3', 'net@train', '6', '3', '9'),
  ('3', 'net@train', '7', '4', '5'),
  ('3', 'net@train', '8', '5', '7'),
  ('3', 'net@train', '9', '6', '8'),
  ('3', 'net@train', '10', '7', '9'),
  ('3', 'net@train', '11', '8', '9'),
  ('3', 'net@train', '12', '9', '9');
INSERT INTO plans (model_id, model, alignment, arena_bytes, unshared_bytes, peak_activation_bytes) VALUES
  ('1', 'net', '16', '128', '320', '128');
INSERT INTO plan_offsets (model_id, model, tensor_id, offset_bytes, bytes, first_step, last_step) VALUES
  ('1', 'net', '0', '0', '64', '0', '0'),
  ('1', 'net', '3', '64', '64', '0', '1'),
  ('1', 'net', '4', '0', '64', '1', '2'),
  ('1', 'net', '5', '64', '64', '2', '3'),
  ('1', 'net', '6', '0', '64', '3', '3');
INSERT INTO _unmatched_events (model_id, model, dims, name, op_type, device, execution_time_us) VALUES
  ('1', 'net', '{batch=2}', 'extra', 'Cast', 'CPUExecutionProvider', '3.0');
