-- A copy of a file has the same identity as its original, so with both attached nothing tells whose macro was called.
CREATE OR REPLACE MACRO _has_no_twin() AS (
  SELECT if(count(comment) = count(DISTINCT comment), true,
            error('two attached databases are copies of one file, so macros cannot tell them apart. DETACH one, '
                  || 'or make the copy with `graphstore backup`'))
  FROM duckdb_tables() WHERE table_name = '_graphstore' AND length(comment) = 32);

-- DuckDB pastes a macro's arguments into its body, where `model` could bind to one of our own columns.
-- So an argument is read only where no such column is in scope, and these helpers leave it out of their rows.
CREATE OR REPLACE MACRO _model_id(_model) AS (
  SELECT coalesce(
    min(_known._id),
    error('there is no model named ' || coalesce('''' || _model || '''', 'NULL') || '. SELECT model FROM models lists them'))
  FROM (SELECT models.model_id AS _id, models.model AS _name FROM models) _known WHERE _known._name = _model
  HAVING _has_no_twin());

-- Rows are picked by id, which lets DuckDB skip every other model's row groups.
CREATE OR REPLACE MACRO _nodes_of(_model) AS TABLE
WITH _wanted AS MATERIALIZED (SELECT _model_id(_model) AS id)
SELECT _n.* EXCLUDE (model_id, model) FROM nodes _n JOIN _wanted ON _n.model_id = _wanted.id;

CREATE OR REPLACE MACRO _tensors_of(_model) AS TABLE
WITH _wanted AS MATERIALIZED (SELECT _model_id(_model) AS id)
SELECT _t.* EXCLUDE (model_id, model) FROM tensors _t JOIN _wanted ON _t.model_id = _wanted.id;

CREATE OR REPLACE MACRO _edges_of(_model) AS TABLE
WITH _wanted AS MATERIALIZED (SELECT _model_id(_model) AS id)
SELECT _e.* EXCLUDE (model_id, model) FROM edges _e JOIN _wanted ON _e.model_id = _wanted.id;

-- The ids of one model, or of all; of those with a tag; with or without variants. Use a plain JOIN with it:
-- under `FROM models m, MACRO(m.model)`, a SEMI JOIN would pair each model with every row of the other table.
CREATE OR REPLACE MACRO _chosen(_model, _tag, _variants) AS TABLE
WITH _asked AS MATERIALIZED (
  SELECT CASE WHEN _model IS NOT NULL THEN _model_id(_model) END AS id, _variants::BOOLEAN AS has_variants,
         _has_no_twin() AS has_no_twin,
         CASE WHEN _tag IS NULL OR EXISTS (FROM (SELECT tags AS _held FROM models) WHERE list_contains(_held, _tag::VARCHAR))
              THEN _tag::VARCHAR ELSE error('no model has the tag ''' || _tag || '''') END AS label)
SELECT _m.model_id FROM models _m, _asked
WHERE has_no_twin AND coalesce(_m.model_id = id, true) AND (label IS NULL OR list_contains(_m.tags, label))
  AND (has_variants OR _m.base_model IS NULL);

-- Every op, op type and family that is known or stored.
CREATE OR REPLACE MACRO _labels() AS TABLE
SELECT unnest(_known_labels()) AS label
UNION SELECT unnest([op, op_type, family, coalesce(nullif(domain, ''), 'ai.onnx') || '::' || op_type])
FROM (SELECT DISTINCT op, op_type, family, domain FROM op_totals);

-- The edges between two nodes.
CREATE OR REPLACE MACRO _links_of(_model) AS TABLE
SELECT src_node_id AS src, dst_node_id AS dst FROM _edges_of(_model) WHERE src_node_id IS NOT NULL;

-- A sum that never hides a gap: NULL if any value is NULL, and 0 for no rows.
-- @arg amount: The column to add up.
-- @example SELECT model, exact_sum(flops) AS flops FROM nodes GROUP BY model ORDER BY model
CREATE OR REPLACE MACRO exact_sum(amount) AS
CASE WHEN count(amount) = count(*) THEN coalesce(sum(amount), 0) END;

-- The one id of those found for `_text`, or an error.
CREATE OR REPLACE MACRO _only_node(_ids, _text) AS
CASE coalesce(len(_ids), 0)
  WHEN 1 THEN _ids[1]
  WHEN 0 THEN error('the model has no node ' || coalesce('''' || _text || '''', 'NULL')
                    || '. find_nodes(model, pattern) searches their names')
  ELSE error(len(_ids) || ' nodes are named ''' || _text || '''. Give one of their ids: ' || _ids[:10]::VARCHAR)
END;

-- One row: the node that a number or a name stands for. DuckDB takes a macro within its own argument for infinite
-- recursion, so node_id_of, which users pass here, must not call it.
CREATE OR REPLACE MACRO _node(_model, _which) AS TABLE
WITH _asked AS MATERIALIZED (SELECT _which::VARCHAR AS text, typeof(_which) = 'VARCHAR' AS is_name),
_found AS (
  SELECT list(_n.node_id ORDER BY _n.node_id) AS ids FROM _nodes_of(_model) _n, _asked
  WHERE _asked.text = CASE WHEN _asked.is_name THEN _n.name ELSE _n.node_id::VARCHAR END)
SELECT _only_node(ids, text) AS id FROM _found, _asked;

-- The id of the node with this name. It is an error if there is none, or more than one.
-- @arg model: The model's name.
-- @arg name: The node's name.
-- @example SELECT node_id_of('resnet50', 'node_linear') AS node_id
CREATE OR REPLACE MACRO node_id_of(model, name) AS (
  WITH _sought AS MATERIALIZED (SELECT name::VARCHAR AS _text),
  _named AS (SELECT list(_n.node_id ORDER BY _n.node_id) AS _ids FROM _nodes_of(model) _n JOIN _sought ON _n.name = _text)
  SELECT _only_node(_ids, _text) FROM _named, _sought);

-- The nodes whose name, module or operator holds some text, in any case.
-- @arg model: The model's name.
-- @arg pattern: The text. As in LIKE, % stands for any run of characters.
-- @column node_id: The node.
-- @column name: Its name.
-- @column op: Its operator.
-- @column module: Its module.
-- @column output_shapes: What it gives.
-- @column flops: Its FLOPs.
-- @example FROM find_nodes('resnet50', 'pool')
CREATE OR REPLACE MACRO find_nodes(model, pattern) AS TABLE
WITH _asked AS MATERIALIZED (SELECT '%' || pattern || '%' AS text)
SELECT node_id, name, op, module, output_shapes, flops FROM _nodes_of(model), _asked
WHERE name ILIKE _asked.text OR module ILIKE _asked.text OR op ILIKE _asked.text OR op_type ILIKE _asked.text
ORDER BY topo_order;

-- The value of the measure that the user named.
CREATE OR REPLACE MACRO _measure(_name, _flops, _macs, _bytes, _params, _time) AS
CASE _name
  WHEN 'flops' THEN _flops WHEN 'macs' THEN _macs WHEN 'memory_bytes' THEN _bytes WHEN 'params' THEN _params
  WHEN 'nodes' THEN 1
  -- In whole nanoseconds, so that one exact type serves every measure.
  WHEN 'time' THEN round(_time * 1000)::HUGEINT
  ELSE error('the measure must be flops, macs, memory_bytes, params, nodes or time, not ' || coalesce(_name, 'NULL'))
END;

-- A model's nodes with the named measure as `_cost`.
CREATE OR REPLACE MACRO _measured(_model, _by) AS TABLE
WITH _asked AS MATERIALIZED (
  SELECT CASE WHEN _by = 'time' AND NOT EXISTS (FROM _nodes_of(_model) WHERE execution_time_us IS NOT NULL)
    THEN error('the model has no timings at its present dims. Attach some with `graphstore profile`')
    ELSE _by END AS kind)
SELECT _n.*, _measure(_asked.kind, flops, macs, memory_bytes, params, execution_time_us) AS _cost
FROM _nodes_of(_model) _n, _asked;
