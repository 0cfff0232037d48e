-- Each pair of nodes of which one reads the other. It `is_private` if nothing else reads what passes between them, and
-- fusing them then saves `bytes`: the writing of that, and each read of it. A view has none to save.
CREATE OR REPLACE MACRO _handovers(_model, _tag, _variants) AS TABLE
WITH
  _models AS MATERIALIZED (FROM _chosen(_model, _tag, _variants)),
  _n AS NOT MATERIALIZED (FROM nodes JOIN _models USING (model_id)),
  -- One join at a time. Given three tables, the planner may join two of them on the model alone.
  _reads AS MATERIALIZED (
    SELECT model_id, src, dst, uses, bytes, readers = 1 AND NOT is_output AS is_only
    FROM (SELECT model_id, tensor_id, src_node_id AS src, dst_node_id AS dst, count(*) AS uses,
                 count(*) OVER (PARTITION BY model_id, tensor_id) AS readers
          FROM edges JOIN _models USING (model_id) WHERE src_node_id IS NOT NULL GROUP BY model_id, tensor_id, src, dst)
    JOIN (FROM tensors JOIN _models USING (model_id)) USING (model_id, tensor_id)),
  _a AS MATERIALIZED (
    SELECT _reads.*, op, is_folded, parent_node_id, kernel_id, executions, bytes_written
    FROM _reads JOIN _n ON (_n.model_id::BIGINT << 32) + node_id = (_reads.model_id::BIGINT << 32) + src)
SELECT _a.model_id, src, dst, _a.op AS src_op, _b.op AS dst_op, _a.is_folded OR _b.is_folded AS is_folded,
       bool_and(is_only AND _a.parent_node_id IS NOT DISTINCT FROM _b.parent_node_id) AS is_private,
       exact_sum(if(_a.kernel_id = _b.kernel_id, 0, _a.bytes * _a.executions
                 * ((_a.bytes_written IS DISTINCT FROM 0)::INT + uses * (_b.bytes_read IS DISTINCT FROM 0)::INT))) AS bytes
FROM _a JOIN _n _b ON (_b.model_id::BIGINT << 32) + _b.node_id = (_a.model_id::BIGINT << 32) + dst
GROUP BY ALL;

-- Chains of nodes, each reading from the one before, that match a pattern. `graphstore match` finds branches too.
-- @arg model: The model's name.
-- @arg pattern: A list of steps. A step is an `op`, an `op_type` or a `family`; `Relu|Clip` is either; `*` is any.
-- @column node_ids: The chain.
-- @column names: Their names.
-- @column ops: Their operators.
-- @column flops: Their FLOPs.
-- @column is_fusable: Nothing outside the chain reads the results inside it.
-- @column saved_bytes: The traffic that fusing it would save; 0 if it is not fusable.
-- @example FROM match_chains('resnet50', ['Conv', 'Add', 'Relu']) LIMIT 3
CREATE OR REPLACE MACRO match_chains(model, pattern) AS TABLE
WITH RECURSIVE
  _asked AS MATERIALIZED (
    SELECT place, len(steps) AS length, unnest(string_split(steps[place], '|')) AS word
    FROM (SELECT steps, generate_subscripts(steps, 1) AS place FROM (SELECT pattern::VARCHAR[] AS steps))),
  _strange AS (
    SELECT word, bool_or(label = word) AS is_stored,
           arg_max(label, (jaro_winkler_similarity(lower(label), lower(word)), label = op_name, label)) AS nearest
    FROM _asked, (SELECT label, upper(label[1]) || label[2:] AS op_name FROM _labels())
    WHERE word <> '*' AND NOT list_contains(_known_labels(), word) GROUP BY word),
  _steps AS MATERIALIZED (
    SELECT place, length, if(is_stored IS NOT false, word, error(
      '''' || word || ''' is no operator or family. Did you mean ''' || nearest || '''?')) AS word
    FROM _asked LEFT JOIN _strange USING (word)),
  _n AS MATERIALIZED (SELECT node_id, name, op, op_type, domain, family, flops, topo_order FROM _nodes_of(model)),
  _fits AS MATERIALIZED (
    SELECT DISTINCT place, length, node_id, name, op, flops
    FROM (SELECT *, unnest([op, op_type, domain || '::' || op_type, family, '*']) AS word FROM _n) JOIN _steps USING (word)),
  _moves AS MATERIALIZED (FROM _handovers(model, NULL, true) JOIN _fits ON node_id = dst),
  _w(is_whole, node_ids, names, ops, flops, is_fusable, saved_bytes) AS (
    SELECT length = 1, [node_id], [name], [op], flops, true, 0::HUGEINT FROM _fits WHERE place = 1
    UNION ALL
    SELECT place = length, node_ids || [node_id], names || [name], ops || [op], _w.flops + _moves.flops,
           is_fusable AND is_private, saved_bytes + bytes
    FROM _w JOIN _moves ON place = len(node_ids) + 1 AND src = node_ids[-1])
SELECT node_ids, names, ops, _w.flops, is_fusable, if(is_fusable, saved_bytes, 0) AS saved_bytes
FROM _w JOIN _n ON node_id = node_ids[1] WHERE is_whole ORDER BY topo_order, node_ids;

-- graphstore's own connections put the fuser in the place of this one.
CREATE OR REPLACE MACRO _fused_now(_model) AS
error(concat('this client cannot run the fuser. First run: graphstore derive ', _model, ' --as fused --fuse'))
  ::STRUCT(node_id INTEGER, kernel_id INTEGER, memory_bytes VARCHAR)[];

-- The kernels that `derive --fuse` makes of a model, by the traffic that each saves. The savings add up to the
-- difference between the two models. Another client than graphstore needs that variant stored, at the same sizes.
-- @arg model: The model's name.
-- @column fusion: The kind, such as attention or convolution epilogue.
-- @column node_ids: The kernel's nodes, without those that fold away.
-- @column ops: Their operators.
-- @column first_name: The name of its first node.
-- @column saved_bytes: The traffic that fusing it would save, with that of the nodes that fold away before it.
-- @example SELECT fusion, count(*), sum(saved_bytes) FROM fusion_candidates('resnet50') GROUP BY ALL ORDER BY 3 DESC
CREATE OR REPLACE MACRO fusion_candidates(model) AS TABLE
WITH
  _base AS MATERIALIZED (SELECT _m.model AS name, dims FROM models _m JOIN _chosen(model, NULL, true) USING (model_id)),
  _stored AS MATERIALIZED (
    SELECT any_value(_base.name) AS name, min(_v.model_id) AS variant_id
    FROM _base LEFT JOIN models _v ON _v.base_model = _base.name AND _v.recipe = '--fuse' AND _v.dims = _base.dims),
  _fused AS (
    SELECT node_id, kernel_id, memory_bytes AS moved FROM nodes WHERE model_id = (SELECT variant_id FROM _stored)
    UNION ALL
    SELECT node_id, kernel_id, memory_bytes::HUGEINT
    FROM (SELECT unnest(CASE WHEN variant_id IS NULL THEN _fused_now(name) END, recursive := true) FROM _stored)),
  _kernels AS (
    SELECT list(node_id ORDER BY topo_order) FILTER (NOT is_folded) AS node_ids,
           list(op ORDER BY topo_order) FILTER (NOT is_folded) AS ops, list(family) FILTER (NOT is_folded) AS families,
           arg_min(name, (is_folded, topo_order)) AS first_name, exact_sum(memory_bytes - moved) AS saved_bytes,
           min(topo_order) AS first_step
    FROM _nodes_of(model) JOIN _fused USING (node_id) GROUP BY _fused.kernel_id)
SELECT CASE WHEN coalesce(len(ops), 0) < 2 THEN 'folded constants'
            WHEN 'attention' IN families OR ('Softmax' IN ops AND 'matmul' IN families) THEN 'attention'
            WHEN 'convolution' IN families THEN if(ops[-1] = 'Conv' AND 'Pad' IN ops, 'padded convolution', 'convolution epilogue')
            WHEN 'matmul' IN families THEN if(ops[-1] = 'MatMul' AND 'Transpose' IN ops, 'transposed product', 'product epilogue')
            WHEN 'reduction' IN families THEN 'normalisation'
            WHEN 'Gather' IN ops THEN 'lookup epilogue'
            WHEN 'normalization' IN families THEN if(ops[-1] LIKE '%Normalization', 'residual norm', 'norm epilogue')
            WHEN list_has_any(ops, ['Transpose', 'Pad', 'Slice', 'Split', 'Concat', 'Expand', 'Tile']) THEN 'rearrangement'
            ELSE 'element-wise' END AS fusion,
       coalesce(node_ids, []) AS node_ids, coalesce(ops, []) AS ops, first_name, saved_bytes
FROM _kernels WHERE saved_bytes IS DISTINCT FROM 0 ORDER BY saved_bytes DESC, first_step;

-- Nodes that repeat an earlier one: the same operator and attributes on the same tensors, or on equal small
-- constants. Removing them may reveal more.
-- @arg model: The model's name.
-- @column node_id: The repeat.
-- @column name: Its name.
-- @column op: Its operator.
-- @column same_as_node_id: The first node that computes the same.
-- @column flops: The FLOPs that it wastes.
-- @column memory_bytes: The traffic that it wastes.
-- @example SELECT op, count(*) FROM duplicate_computations('bert_base') GROUP BY op ORDER BY 2 DESC, op
CREATE OR REPLACE MACRO duplicate_computations(model) AS TABLE
WITH _operands AS (
  SELECT dst_node_id AS node_id, list((dst_slot, CASE WHEN role = 'constant' AND value IS NOT NULL
           THEN concat(dtype, shape::VARCHAR, hex(value)) ELSE tensor_id::VARCHAR END) ORDER BY dst_slot) AS operands
  FROM _edges_of(model) JOIN _tensors_of(model) USING (tensor_id) WHERE dst_slot IS NOT NULL GROUP BY dst_node_id)
SELECT node_id, name, op, first_value(node_id) OVER _alike AS same_as_node_id, flops, memory_bytes
FROM _nodes_of(model) JOIN _operands USING (node_id)
WHERE family NOT IN ('random', 'unknown', 'custom', 'control') AND op <> 'Dropout'
WINDOW _alike AS (
  PARTITION BY op_type, costed_as, attributes::VARCHAR, operands, output_shapes, dtype, parent_node_id, branch
  ORDER BY topo_order)
QUALIFY same_as_node_id <> node_id ORDER BY topo_order;

-- Nodes that depend on stored data alone, so that they could run once, ahead of time.
-- @arg model: The model's name.
-- @column node_id: The node.
-- @column name: Its name.
-- @column op: Its operator.
-- @column output_shapes: What it gives.
-- @column flops: The FLOPs that folding saves.
-- @column memory_bytes: The traffic that folding saves.
-- @example SELECT op, count(*), sum(memory_bytes) FROM foldable_nodes('bert_base') GROUP BY op ORDER BY op
CREATE OR REPLACE MACRO foldable_nodes(model) AS TABLE
SELECT node_id, name, op, output_shapes, flops, memory_bytes FROM _nodes_of(model)
WHERE is_constant AND family <> 'constant' ORDER BY memory_bytes DESC, topo_order;

-- A Transpose's permutation, from 0. ONNX reverses the axes if none is given.
CREATE OR REPLACE MACRO _permutation(_attributes, _rank) AS
coalesce(try_cast(_attributes->'perm' AS BIGINT[]), range(_rank - 1, -1, -1));

-- Casts, transposes and copies that change nothing at the model's present dims.
-- @arg model: The model's name.
-- @column node_id: The node.
-- @column name: Its name.
-- @column op: Its operator.
-- @column reason: Why it is not needed.
-- @column memory_bytes: The traffic that it wastes.
-- @example SELECT reason, count(*) FROM no_op_nodes('bert_base') GROUP BY reason ORDER BY reason
CREATE OR REPLACE MACRO no_op_nodes(model) AS TABLE
WITH
  _n AS MATERIALIZED (
    SELECT node_id, _node.name, op, memory_bytes, topo_order, _in.producer_node_id AS source, _in.shape,
           _in.dtype AS from_dtype, _out.dtype AS to_dtype, _in.elements IS NOT NULL AND _in.shape = _out.shape AS same_shape,
           CASE WHEN op = 'Transpose' THEN _permutation(attributes, len(_in.shape)) END AS perm,
           _out.bytes > _in.bytes AND _in.dtype LIKE '%float%' AND _out.dtype LIKE '%float%' AS widens
    FROM _nodes_of(model) _node
    JOIN _tensors_of(model) _in ON _in.tensor_id = input_tensor_ids[1]
    JOIN _tensors_of(model) _out ON _out.tensor_id = output_tensor_ids[1]
    WHERE op IN ('Cast', 'Transpose', 'Identity', 'Reshape', 'Expand', 'Tile')),
  _judged AS (
    SELECT _n.*, list_filter(_n.perm, lambda _axis: _n.shape[_axis + 1] IS DISTINCT FROM 1) AS moved, CASE
      WHEN _n.op = 'Identity' THEN 'passes its input on'
      WHEN _n.op = 'Cast' AND _n.from_dtype = _n.to_dtype THEN 'casts to the type that it already has'
      WHEN _n.op = 'Cast' AND _before.op = 'Cast' AND _before.widens AND _before.from_dtype = _n.to_dtype
        THEN 'undoes the cast before it'
      WHEN _n.op IN ('Reshape', 'Expand', 'Tile') AND _n.same_shape THEN 'gives the shape that it already has'
      WHEN _n.perm = range(len(_n.perm)) THEN 'keeps the axes in order'
      WHEN list_transform(_n.perm, lambda _axis: _before.perm[_axis + 1]) = range(len(_n.perm))
        THEN 'undoes the transpose before it'
      WHEN moved = list_sort(moved) THEN 'moves only axes of size 1, so a reshape would do'
    END AS reason
    FROM _n LEFT JOIN _n _before ON _before.node_id = _n.source)
SELECT node_id, name, op, reason, memory_bytes FROM _judged WHERE reason IS NOT NULL ORDER BY topo_order;
