-- The view `op_inventory`, for some of the models.
-- @arg model: One model's name; by default, all.
-- @arg tag: Only the models with this tag.
-- @arg variants: false leaves variants out.
-- @column op_type: The operator, as the source spells it.
-- @column domain: Its domain; empty for standard ONNX.
-- @column opset: The version of that domain.
-- @column dtype: The type that it computes in.
-- @column op: Its name in the shared vocabulary.
-- @column model_count: Models that use it.
-- @column node_count: Its nodes in all of them.
-- @column flops: Their FLOPs; NULL if any are unknown.
-- @column known_flops: The FLOPs that are known: a lower bound.
-- @example FROM op_inventory_of(variants := false) LIMIT 5
CREATE OR REPLACE MACRO op_inventory_of(model := NULL, tag := NULL, variants := true) AS TABLE
WITH _picked AS MATERIALIZED (FROM _chosen(model, tag, variants))
SELECT op_type, domain, opset, dtype, op, count(DISTINCT model_id) AS model_count, sum(node_count) AS node_count,
       exact_sum(flops) AS flops, sum(known_flops) AS known_flops
FROM op_totals JOIN _picked USING (model_id) GROUP BY op_type, domain, opset, dtype, op
ORDER BY model_count DESC, node_count DESC, op_type, domain, opset, dtype, op;

-- Every operator that any model uses, subgraphs included: what a runtime or compiler must support.
-- @columns op_inventory_of
-- @example FROM op_inventory LIMIT 5
CREATE OR REPLACE VIEW op_inventory AS FROM op_inventory_of();

-- The chosen models' operators. `missing_op` is NULL for one that is supported, else the entry that would admit it.
CREATE OR REPLACE MACRO _support(_model, _tag, _variants, _supported) AS TABLE
WITH
  _given AS MATERIALIZED (
    SELECT if(parts.dtype = '', entry, parts.name) AS word,
           nullif(coalesce((_dtype_spellings())[lower(parts.dtype)],
                           if(parts.dtype = '', '', error('the entry ' || entry || ' ends in no dtype'))), '') AS only_in
    FROM (SELECT entry, regexp_extract(entry, '^(.*[^:]):([^:]+)$', ['name', 'dtype']) AS parts
          FROM (SELECT unnest(_supported::VARCHAR[]) AS entry))),
  _strange AS (
    SELECT word, arg_max(label, (jaro_winkler_similarity(lower(label), lower(word)), label)) AS nearest
    FROM _given, _labels() WHERE word NOT LIKE '%::*'
      AND NOT list_has_any(_known_labels(), [replace(word, 'ai.onnx::', ''), 'coreml::' || word])
    GROUP BY word HAVING NOT bool_or(label = word)),
  _asked AS MATERIALIZED (
    SELECT if(nearest IS NULL, word, error(
      '''' || word || ''' is no operator of any format. Did you mean ''' || nearest || '''?')) AS word, only_in
    FROM _given LEFT JOIN _strange USING (word)),
  _used AS MATERIALIZED (
    SELECT model_id, op_type, domain, op, dtype, sum(node_count) AS node_count, sum(folded_nodes) AS folded_nodes,
           bool_and(family <> 'unknown') AND (bool_or(opset IS NULL) OR list_contains(_other_formats(), domain)) AS is_other_format
    FROM op_totals JOIN _chosen(_model, _tag, _variants) USING (model_id) GROUP BY model_id, op_type, domain, op, dtype),
  _kinds AS (
    SELECT DISTINCT op_type, domain, op, dtype, is_other_format, coalesce(nullif(domain, ''), 'ai.onnx') AS home,
           -- A custom operator may borrow a standard one's name, so a bare name does not admit it.
           if(home = 'ai.onnx' OR starts_with(op_type, home || '.'), op_type, home || '::' || op_type) AS spelled
    FROM _used),
  _judged AS (
    SELECT op_type, domain, op, dtype, is_other_format,
           CASE WHEN count(word) = 0 THEN spelled WHEN NOT bool_or(only_in IS NULL OR only_in IS NOT DISTINCT FROM dtype)
                THEN concat(spelled, ':', dtype) END AS missing_op
    FROM _kinds LEFT JOIN _asked ON word IN (spelled, home || '::*', home || '::' || op_type)
      OR (word = op AND (is_other_format OR only_in IS NOT NULL))
      OR (word = op_type AND list_contains(_other_formats(), domain))
    GROUP BY op_type, domain, op, dtype, is_other_format, spelled)
SELECT _used.*, missing_op FROM _used JOIN _judged
  ON _judged.op_type = _used.op_type AND _judged.op = _used.op AND _judged.domain IS NOT DISTINCT FROM _used.domain
  AND _judged.dtype IS NOT DISTINCT FROM _used.dtype AND _judged.is_other_format IS NOT DISTINCT FROM _used.is_other_format;

-- The models that a runtime cannot run, and why: one row for each operator that it lacks.
-- @arg supported: A list of the op types that it has, as `Conv`, `com.microsoft::Gelu` or `com.microsoft::*`.
--   `Conv:int8` admits one dtype only. Another format's operator goes by its own name or by the shared `op`, so
--   `CONV_2D`, `tflite::CONV_2D` and `Conv` all admit TFLite's convolution.
-- @arg ignore_folded: true leaves out what a compiler folds away: constants, shape arithmetic, a weight's dequantisation.
-- @arg tag: Only the models with this tag.
-- @arg variants: false leaves variants out.
-- @column model: A model that it cannot run.
-- @column missing_op: The operator, spelled as it would be added to the list.
-- @column node_count: The model's nodes of that operator.
-- @example FROM unsupported_ops(['Conv', 'Relu', 'Add', 'MaxPool', 'Gemm']) WHERE model = 'resnet50'
CREATE OR REPLACE MACRO unsupported_ops(supported, ignore_folded := false, tag := NULL, variants := true) AS TABLE
WITH _missing AS MATERIALIZED (
  SELECT model_id, missing_op, sum(node_count - if(ignore_folded::BOOLEAN, folded_nodes, 0)) AS node_count
  FROM _support(NULL, tag, variants, supported) WHERE missing_op IS NOT NULL GROUP BY model_id, missing_op)
SELECT model, missing_op, node_count FROM _missing JOIN models USING (model_id) WHERE node_count > 0 ORDER BY model, missing_op;

-- The chains of operators that recur across the models, by the traffic that fusing them would save. Nodes that fold
-- away take no part. Occurrences may overlap, and their savings then do too.
-- @arg length: Operators in a chain, from 2 to 8.
-- @arg tag: Only the models with this tag.
-- @arg variants: false leaves variants out.
-- @column ops: The chain.
-- @column model_count: The models that have it.
-- @column occurrences: How often it occurs in all of them.
-- @column fusable: The occurrences whose inner results nothing else reads.
-- @column saved_bytes: The traffic that fusing those would save, where it is known.
-- @column models: The first three of the models, by name.
-- @example FROM frequent_patterns(3) LIMIT 5
CREATE OR REPLACE MACRO frequent_patterns(length, tag := NULL, variants := true) AS TABLE
WITH RECURSIVE
  _asked AS MATERIALIZED (SELECT if(length BETWEEN 2 AND 8, length, error('the length must be from 2 to 8')) AS steps),
  _e AS MATERIALIZED (FROM _handovers(NULL, tag, variants) WHERE NOT is_folded),
  -- Chains that end at one node and read alike are one row.
  _w(model_id, node_id, ops, chains, fusable, saved) AS (
    SELECT model_id, dst, [src_op, dst_op], 1::HUGEINT, is_private::INT::HUGEINT, if(is_private, coalesce(bytes, 0), 0)::HUGEINT FROM _e
    UNION ALL
    SELECT _w.model_id, dst, ops || [dst_op], sum(chains), sum(if(is_private, fusable, 0)),
           sum(if(is_private, saved + fusable * coalesce(bytes, 0), 0))
    FROM _w JOIN _e ON _e.model_id = _w.model_id AND src = node_id WHERE len(ops) < (SELECT steps FROM _asked) GROUP BY ALL),
  _by_model AS (
    SELECT ops, model_id, sum(chains) AS chains, sum(fusable) AS fusable, sum(saved) AS saved
    FROM _w WHERE len(ops) = (SELECT steps FROM _asked) GROUP BY ALL)
SELECT ops, count(*) AS model_count, sum(chains) AS occurrences, sum(_by_model.fusable) AS fusable,
       sum(saved) AS saved_bytes, min(model, 3) AS models
FROM _by_model JOIN models USING (model_id) GROUP BY ops HAVING occurrences > 1 ORDER BY saved_bytes DESC, occurrences DESC, ops;

CREATE OR REPLACE MACRO _channels_first(_shape, _is_last) AS if(_is_last, [_shape[1], _shape[-1]] || _shape[2:-2], _shape);

-- The view `conv_shapes`, for some of the models.
-- @arg model: One model's name; by default, all.
-- @arg tag: Only the models with this tag.
-- @arg variants: false leaves variants out.
-- @column op: Conv or ConvTranspose.
-- @column dtype: The type that it computes in.
-- @column input_shape: Its input, with the channels first whatever the format.
-- @column filter_shape: Its filters in ONNX's order: outputs, inputs of a group, then the kernel.
-- @column output_shape: Its output, which also tells the padding.
-- @column strides: Its strides.
-- @column dilations: Its dilations.
-- @column group_count: Its groups.
-- @column macs: The MACs of all such nodes.
-- @column node_count: How many there are.
-- @column model_count: In how many models.
-- @example FROM conv_shapes_of('resnet50') LIMIT 5
CREATE OR REPLACE MACRO conv_shapes_of(model := NULL, tag := NULL, variants := true) AS TABLE
WITH
  _picked AS MATERIALIZED (FROM _chosen(model, tag, variants)),
  _calls AS (
    SELECT op, dtype, input_shapes[1] AS data, input_shapes[if(costed_as LIKE '%QLinearConv', 4, 2)] AS filters,
           output_shapes[1] AS result, (attributes->>'channels_last') = '1' OR costed_as LIKE '%Nhwc%' AS is_last,
           -- A model that an earlier release stored has no canonical attributes until it is costed again.
           coalesce(canonical_attributes, attributes)::VARCHAR AS settings, model_id, sum(macs) AS macs, count(*) AS node_count
    FROM nodes JOIN _picked USING (model_id) WHERE op IN ('Conv', 'ConvTranspose') AND macs > 0 GROUP BY ALL),
  _read AS (
    SELECT *, coalesce(try_cast(settings->'group' AS BIGINT), 1) AS group_count,
           try_cast(settings->'in_channels' AS BIGINT) AS inputs, try_cast(settings->'out_channels' AS BIGINT) AS outputs
    FROM _calls)
SELECT op, dtype, _channels_first(data, is_last) AS input_shape,
       if(outputs IS NULL, filters, if(op = 'Conv', [outputs, inputs // group_count], [inputs, outputs // group_count])
          || try_cast(settings->'kernel_shape' AS BIGINT[])) AS filter_shape,
       _channels_first(result, is_last) AS output_shape,
       coalesce(try_cast(settings->'strides' AS BIGINT[]), repeat([1], len(filters) - 2)) AS strides,
       coalesce(try_cast(settings->'dilations' AS BIGINT[]), repeat([1], len(filters) - 2)) AS dilations,
       group_count, sum(macs) AS macs, sum(node_count) AS node_count, count(DISTINCT model_id) AS model_count
FROM _read GROUP BY ALL ORDER BY macs DESC, 1, 2, 3, 4, 5, 6, 7, 8;

-- The distinct convolutions of all models, ranked by MACs: what a kernel author should tune first.
-- @columns conv_shapes_of
-- @example FROM conv_shapes LIMIT 5
CREATE OR REPLACE VIEW conv_shapes AS FROM conv_shapes_of();

-- The view `matmul_shapes`, for some of the models.
-- @arg model: One model's name; by default, all.
-- @arg tag: Only the models with this tag.
-- @arg variants: false leaves variants out.
-- @column dtype: The type that it computes in.
-- @column batch_count: Independent products in one call.
-- @column m: Rows of the left operand.
-- @column k: The shared axis.
-- @column n: Columns of the right operand.
-- @column macs: The MACs of all such nodes.
-- @column node_count: How many there are.
-- @column model_count: In how many models.
-- @example FROM matmul_shapes_of(tag := 'demo') LIMIT 5
CREATE OR REPLACE MACRO matmul_shapes_of(model := NULL, tag := NULL, variants := true) AS TABLE
WITH
  _picked AS MATERIALIZED (FROM _chosen(model, tag, variants)),
  _calls AS (
    SELECT dtype, input_shapes[1] AS a, output_shapes[1] AS c, attributes::VARCHAR AS settings,
           -- A packed weight is one matrix, whatever its stored shape.
           if(costed_as SIMILAR TO '.*(NBits|Bnb4)', [0, 0],
              input_shapes[if(costed_as SIMILAR TO '.*(QLinearMatMul|QGemm)', 4, 2)]) AS b,
           model_id, sum(macs) AS macs, count(*) AS node_count
    FROM nodes JOIN _picked USING (model_id)
    WHERE op = 'MatMul' AND macs > 0 AND costed_as NOT SIMILAR TO '.*(Mlp|Qkv|GroupedMatMul)' GROUP BY ALL),
  _sized AS (
    SELECT *, list_reduce(c::HUGEINT[], lambda x, y: x * y, 1::HUGEINT) AS elements, if(len(b) = 1, 1, c[-1]) AS n,
           if((settings->>'transA') = '1' AND len(a) > 1, a[-2], a[-1]) AS k,
           CASE WHEN coalesce(list_max(b[:-3]), 1) = 1 THEN elements // n WHEN len(a) = 1 THEN 1 ELSE c[-2] END AS m
    FROM _calls)
SELECT dtype, elements // m // n AS batch_count, m, k, n,
       sum(macs) AS macs, sum(node_count) AS node_count, count(DISTINCT model_id) AS model_count
FROM _sized GROUP BY ALL ORDER BY macs DESC, 1, 2, 3, 4, 5;

-- The distinct matrix products of all models, as batch_count times [m, k] x [k, n], ranked by MACs. Rows that share
-- one right operand count into m. Fused attention, experts and einsums are other kernels, and are left out.
-- @columns matmul_shapes_of
-- @example FROM matmul_shapes LIMIT 5
CREATE OR REPLACE VIEW matmul_shapes AS FROM matmul_shapes_of();

-- The view `same_structure`, for some of the models.
-- @arg model: One model's name; by default, all.
-- @arg tag: Only the models with this tag.
-- @arg variants: false leaves variants out.
-- @column digest: The hash that they share.
-- @column model_count: How many they are.
-- @column models: Their names.
-- @example FROM same_structure_of(variants := false) LIMIT 5
CREATE OR REPLACE MACRO same_structure_of(model := NULL, tag := NULL, variants := true) AS TABLE
WITH _picked AS MATERIALIZED (FROM _chosen(model, tag, variants))
SELECT digest, count(*) AS model_count, list(member ORDER BY member) AS models
FROM (SELECT digest, models.model AS member FROM models JOIN _picked USING (model_id))
GROUP BY digest HAVING count(*) > 1 ORDER BY model_count DESC, 3;

-- Groups of models with the same structure, such as the fine-tunes of one base model.
-- @columns same_structure_of
-- @example FROM same_structure
CREATE OR REPLACE VIEW same_structure AS FROM same_structure_of();

-- Each model's share of each op, as a unit vector.
CREATE OR REPLACE MACRO _model_mixes() AS TABLE
SELECT model_id, models.model AS name, base_model IS NULL AS is_base, parts
FROM models LEFT JOIN (
  SELECT model_id, list_sort(list({'op': op, 'part': round(part, 12)})) AS parts
  FROM (SELECT model_id, op, sum(node_count) / sqrt(sum(sum(node_count) ** 2) OVER (PARTITION BY model_id)) AS part
        FROM op_totals WHERE flops IS DISTINCT FROM 0 AND coalesce(dtype, '') NOT IN ('int64', 'bool') GROUP BY model_id, op)
  GROUP BY model_id) USING (model_id);

-- The models whose mix of operators is most like one model's. Constants and shape arithmetic say more about the
-- exporter than about the model, so only nodes that do arithmetic count.
-- @arg model: The model's name.
-- @arg top: How many; by default 5.
-- @arg variants: false leaves variants out.
-- @column neighbour: Another model.
-- @column similarity: The cosine between their numbers of nodes of each `op`: 1 for the same mix.
-- @example FROM nearest_models('resnet50', 3)
CREATE OR REPLACE MACRO nearest_models(model, top := 5, variants := true) AS TABLE
SELECT _nearest.neighbour, _nearest.similarity
FROM (SELECT _m.model_id AS _id, _m.parts AS _parts FROM _model_mixes() _m) _wanted
JOIN (SELECT _model_id(model) AS _id) USING (_id),
-- This depends on the mix alone, so a call for every model compares each pair of distinct mixes once.
LATERAL (
  SELECT _member.name AS neighbour, _member.id, _scored.similarity
  FROM (SELECT _members, round(coalesce(list_sum([
                 _theirs.part * _wanted._parts[list_position([_p.op FOR _p IN _wanted._parts], _theirs.op)].part
                 FOR _theirs IN _kind.parts]), 0), 6) AS similarity
        FROM (SELECT _m.parts, list_sort(list({'name': _m.name, 'id': _m.model_id}))[:top + 1] AS _members
              FROM _model_mixes() _m WHERE variants::BOOLEAN OR _m.is_base GROUP BY _m.parts) _kind
        QUALIFY row_number() OVER (ORDER BY similarity DESC, _members[1].name) <= top + 1) _scored,
       unnest(_scored._members) _listed(_member)) _nearest
WHERE _nearest.id <> _id
QUALIFY row_number() OVER (ORDER BY _nearest.similarity DESC, _nearest.neighbour) <= top ORDER BY 2 DESC, 1;
